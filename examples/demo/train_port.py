"""Train the MindSpore port from port.ckpt, as docs/how-to/port-to-mindspore.md saves it."""

import mindspore as ms
import numpy as np
import port

model = port.Transformer(vocabulary=100, width=32, heads=4, layers=2).set_train()
ms.load_checkpoint("port.ckpt", model)
optimizer = ms.nn.SGD(model.trainable_params(), learning_rate=0.1, momentum=0.9)
loss_and_gradients = ms.value_and_grad(model, None, optimizer.parameters)
for tokens in np.random.default_rng(0).integers(100, size=(3, 2, 17), dtype=np.int32):
    _, gradients = loss_and_gradients(ms.Tensor(tokens[:, :-1]), ms.Tensor(tokens[:, 1:]))
    optimizer(gradients)
