"""The process that writes one checkpoint into the cache."""

import shutil
import time

from quantstudy.cache import mark_checkpoint
from quantstudy.processes.child import collect_garbage_rarely, read_job
from quantstudy.schemes import llm_compressor, torchao
from quantstudy.schemes.loading import bitsandbytes_config, load_model
from quantstudy.schemes.weights import Weights

_SAVING_CONFIGS = {"torchao": torchao.saving_config, "bitsandbytes": bitsandbytes_config}


def write_checkpoint(weights: Weights) -> None:
    """Quantizes the model into the cache. The folder appears whole or not at all."""
    began = time.monotonic()
    from transformers import AutoTokenizer, set_seed

    folder = weights.folder
    workspace = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(workspace, ignore_errors=True)
    partial = workspace / "checkpoint"
    partial.mkdir(parents=True)
    try:
        set_seed(weights.seed)
        if weights.library == "llmcompressor":
            llm_compressor.write_checkpoint(weights, partial)
        else:
            load_model(weights, _SAVING_CONFIGS[str(weights.library)](weights)).save_pretrained(partial)
        tokenizer = AutoTokenizer.from_pretrained(weights.source.folder, trust_remote_code=weights.trust_remote_code)
        tokenizer.save_pretrained(partial)
        for path in weights.source.folder.glob("*process*.json"):  # a multimodal model's
            shutil.copyfile(path, partial / path.name)
        mark_checkpoint(partial, time.monotonic() - began)
        partial.rename(folder)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


if __name__ == "__main__":
    collect_garbage_rarely()
    write_checkpoint(Weights.model_validate(read_job()))
