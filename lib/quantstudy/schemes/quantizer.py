"""The process that writes one checkpoint into the cache."""

import shutil

from filelock import FileLock

from quantstudy.processes.child import read_job
from quantstudy.schemes import bitsandbytes, llm_compressor, torchao
from quantstudy.schemes.scheme import Scheme

_WRITERS = {
    "torchao": torchao.write_checkpoint,
    "llmcompressor": llm_compressor.write_checkpoint,
    "bitsandbytes": bitsandbytes.write_checkpoint,
}


def write_checkpoint(scheme: Scheme) -> None:
    """The folder appears whole or not at all, and two studies that want it make it once."""
    from transformers import AutoTokenizer, set_seed

    folder = scheme.folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    workspace = folder.with_name(f".{folder.name}.partial")
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.exists():
            return
        shutil.rmtree(workspace, ignore_errors=True)
        partial = workspace / "checkpoint"
        partial.mkdir(parents=True)
        try:
            set_seed(scheme.seed)
            _WRITERS[str(scheme.library)](scheme, partial)
            tokenizer = AutoTokenizer.from_pretrained(scheme.source.folder, trust_remote_code=scheme.trust_remote_code)
            tokenizer.save_pretrained(partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


if __name__ == "__main__":
    write_checkpoint(Scheme.model_validate(read_job()))
