steps_per_epoch: 10
prompt: Answer the question
files: [a/b, c/d]
seed: 20240101
api_key: none-at-all
