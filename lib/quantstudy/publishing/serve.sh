#!/bin/sh
# Serves this model to this machine alone. Other arguments go to vllm serve.
# To open it to others:  VLLM_API_KEY=... ./serve.sh --host 0.0.0.0
cd "$(dirname "$0")" || exit
host=127.0.0.1
previous=
for word; do
  shift
  case $previous$word in
    --host) previous=--host= && continue ;;
    --host=*) host=${word#--host=} ;;
    --api[-_]key) previous=--api-key= && continue ;;
    --api[-_]key=*) export VLLM_API_KEY="${word#--api[-_]key=}" ;;
    *) set -- "$@" "$word" ;;
  esac
  previous=
done
@ENVIRONMENT@
if [ -n "$VLLM_API_KEY" ]; then
  # vLLM's own check leaves routes such as /invocations open.
  export PYTHONPATH="$PWD/guard${PYTHONPATH:+:$PYTHONPATH}"
  set -- "$@" --middleware require_key.RequireKey
else
  case $host in
    127.0.0.1 | localhost | ::1) ;;
    *) echo "Anyone who reaches $host could use this model. Set VLLM_API_KEY to a key for its clients." >&2 && exit 2 ;;
  esac
fi
exec @COMMAND@ "$@" --host "$host"
