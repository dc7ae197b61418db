# quantstudy wrote this file, which repeats the run from any folder.
name: own-command
model: HuggingFaceTB/SmolLM2-135M-Instruct
log: inputs/c1dc6470/requests.jsonl.gz
public_log: true
modes: [compiled]
workloads:
- name: log-latency
  input_tokens: [95]
  output_tokens: [24]
  concurrency: [1]
  from_log: true
  own_output_lengths: true
  usual_input_tokens: 16.301
  usual_output_tokens: 16.004333333333335
- name: log
  input_tokens: [95]
  output_tokens: [24]
  concurrency: [8]
  from_log: true
  own_output_lengths: true
  usual_input_tokens: 16.301
  usual_output_tokens: 16.004333333333335
slo: {ttft_ms: 500.0, tpot_ms: 80.0}
price_per_hour: 0.1
target_rate: 20.4
tasks:
- {name: log, chat_template: true, max_gen_tokens: 64, input_tokens: 95}
- {name: builtin}
engine_args:
  served_model_name: [assistant]
  port: 8123
  max_model_len: 1024
  max_num_seqs: 32
  api_key: ${API_KEY}
env: {VLLM_CPU_KVCACHE_SPACE: '1'}
revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
