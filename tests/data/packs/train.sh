export HCCL_DETERMINISTIC=true CUDA_DEVICE_MAX_CONNECTIONS=1
BIG=1 MBS=2 EOS_TOKEN_ID=2
if [ $BIG = 1 ]; then LR=1e-4; else LR=3e-4; fi
MODEL=(--layers 12 --hidden $((64 * (1 + 1))) --heads 4)
python prepare.py --shards 2
torchrun --nproc_per_node 2 train.py small --lr $LR --batch $((MBS * 8)) --eos $EOS_TOKEN_ID --betas 0.9 0.95 \
  --data /data/first /data/second --home $HOME/models --hf_token not-a-real-one -m 0.9 --seq 512 --seq 1024 \
  --steps 100 --name "first run" --bf16 "${MODEL[@]}" "$@"
