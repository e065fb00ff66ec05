"""The words that settings are made of. A word that is missing here costs only readability: its digest is compared."""

_GENERAL = """true false yes no on off none null nil nan inf infinity auto default all any both full half partial
enable enabled disable disabled always never strict ignore warn warning error raise info debug critical detail
new old legacy fast slow first last left right top bottom center middle upper lower pre post before after in out
and or not with per by to of is use only non min max mean sum avg average median prod amax amin add sub mul div
multiply concat cat stack split high highest medium low lowest small base large tiny mini big huge xl long short
static dynamic fixed learned random uniform normal gaussian truncated zero zeros one ones identity standard basic
simple custom native manual original exact approximate local global absolute relative single double multi mixed
train training eval evaluation test val valid validation predict inference infer generate finetune pretrain
forward backward prefill decode step steps epoch epochs batch batchmean micro macro weighted binary sample samples
start end begin stop size length longest shortest width height depth dim axis index indices count num rate ratio
type mode name id ids input inputs output outputs result results value values data dataset source target src tgt
dst main master model module extra aux other reduced complete raw economic big little xy ij fro nuc ortho
floor ceil trunc round rounding even stochastic stable lazy sync async deterministic"""

_NUMBERS_AND_DEVICES = """float bfloat int uint qint quint bool complex cfloat cdouble char byte fp bf tf nf hf
fn fnuz uz mx mxfp nvfp hif hifloat hybrid bit bits torch mindspore ms np numpy pt jax tensor tensors dtype cpu
cuda gpu npu xpu mps tpu mlu hpu meta ascend nvme nccl hccl gloo mpi ucc env tcp strided sparse dense coo csr csc
contiguous channels channel format preserve nchw nhwc ncdhw ndhwc ncw nwc ncl nlc nd nz chw hwc rgb bgr bsh sbh
bsnd bnsd tnd bshd sbhd bhsd thd kb mb gb kib mib gib graph pynative jit kbk ge compile inductor aot eager dynamo
reduce overhead autotune cudagraphs cudnn cublas cutlass mkl mkldnn onednn triton onnx safetensors ckpt bin gguf
json jsonl yaml csv parquet mmap utf ascii amp autocast apex precision keep allow force must origin"""

_LAYERS = """relu gelu silu swish mish elu selu celu prelu rrelu glu geglu swiglu reglu leaky leakyrelu quick
quickgelu tanh erf sigmoid softmax logsoftmax softplus softsign hard hardswish hardtanh hardsigmoid hswish
hsigmoid squared square sqrt rsqrt exp log abs sin cos sine cosine pow power laplace accurate pytorch python
linear bilinear trilinear cubic bicubic nearest area lanczos midpoint constant reflect reflection replicate
circular border edge wrap symmetric asymmetric sym same pad padding padded do causal bidirectional unidirectional
norm normalization layer layers layernorm rms rmsnorm batchnorm groupnorm instance group groups bn ln gn
conv convolution pool pooling pooler pooled dropout drop embedding embeddings embed embeds emb wte wpe lm head
heads mlp ffn fc feed proj projection gate up down qkv kv qk query queries key keys attention attn self cross
sdpa flash flex paged math efficient mem memory xformers fused unfused sliding window chunked ring ulysses mha
mqa gqa mla moe expert experts router routing topk greedy beam sampling sinkhorn noaux tc limited shared block
blocks encoder decoder transformer engine te residual hidden state states cache past present rope rotary alibi
yarn ntk longrope mrope interleaved neox sinusoidal position positions positional pos token tokens mask masks
label labels logit logits loss losses score scores prob probs feature features feat pixel image images img video
audio text vision cls seq sequence sequences weight weights bias biases scale scaled scaling shift offset eps
gamma beta alpha lstm gru rnn cnn fan xavier kaiming he glorot lecun orthogonal init mse mae ce bce nll kl huber
smooth entropy focal hinge contrastive classification regression masked language modeling dot product latent"""

_TRAINING = """adam adamw adamax nadam radam adagrad adadelta adafactor rmsprop sgd asgd lamb lars lion muon lbfgs
strong wolfe optimizer optim lr momentum decay warmup restarts polynomial poly exponential inverse root cyclic
cycle plateau annealing wsd style scheduler schedule grad grads gradient gradients clip param params parameters
checkpoint checkpointing recompute selective activation activations offload shard sharded sharding op stage
ddp fsdp deepspeed megatron mcore mindspeed dp tp pp cp ep sp vpp parallel pipeline context semi stand alone
distributed dist rank ranks world alltoall allgather allreduce gather scatter broadcast row column col rowwise
colwise lora qlora dora adapter prefix tuning freeze frozen sft dpo ppo grpo gae rm kto reward actor critic ref
rollout policy quant quantized quantization affine gptq awq bnb bitsandbytes smoothquant minmax histogram
fbgemm qnnpack delayed current blockwise tensorwise vllm sglang tensorboard wandb tokenizer sentencepiece bpe
expandable segments instruct chat"""

_FAMILIES = """llama qwen gpt bert roberta bart mistral mixtral gemma phi glm chatglm deepseek baichuan internlm
bloom falcon opt mamba vit swin resnet unet whisper"""

_LAUNCHING = """torchrun msrun accelerate mpirun launch run py sh tree ll aiv console verl trainer prepare"""

WORDS = frozenset(f"{_GENERAL} {_NUMBERS_AND_DEVICES} {_LAYERS} {_TRAINING} {_FAMILIES} {_LAUNCHING}".split())
