export HCCL_DETERMINISTIC=true
torchrun --nproc-per-node 2 train.py --lr 1e-4 --data /data/corpus
