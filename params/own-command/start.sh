#!/bin/bash
export VLLM_CPU_KVCACHE_SPACE=1
exec vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \
    --served-model-name assistant --host 127.0.0.1 --port 8123 \
    --max-model-len 1024 --max-num-seqs 32 \
    --api-key "$API_KEY"
