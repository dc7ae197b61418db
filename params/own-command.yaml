# What should change in this `vllm serve` command, and how many replicas does its log need?
# Needs two cores and 13 GB of memory. Run it from the project's folder. The log is generated, by
# benchmarks/own_command.py: 6,000 short requests that arrive at about 20 a second.
name: own-command
serve: params/own-command/start.sh
log: params/own-command/requests.jsonl.gz
public_log: true
slo: {ttft_ms: 500, tpot_ms: 80}
price_per_hour: 0.1
