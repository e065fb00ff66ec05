embedding.weight: embedding.weight
norm.weight: norm.weight
norm.bias: norm.bias
head.weight: head.weight
head.bias: head.bias
