"""What a model's files hold, wherever they lie."""

import json

from quantstudy.cache import hashes_of, work_folder
from quantstudy.files import digest, read_or_set_aside, write_atomically
from quantstudy.models.checkpoint import ModelFiles


def content_digest(model: ModelFiles) -> str:
    """Of the weights, the config and the tokenizer, or "" if they are not all here. They are read only once."""
    names = model.weight_files + [name for name in ("config.json", "tokenizer.json") if name in model.file_bytes]
    if model.missing_files().keys() & names:
        return ""
    stamps = [(name, (stat := (model.folder / name).stat()).st_size, stat.st_mtime_ns) for name in names]
    known = work_folder("contents") / f"{digest([model.folder, stamps])}.json"
    if not (found := read_or_set_aside(known, json.loads)):
        found = digest(hashes_of(model.folder, names))
        write_atomically(known, json.dumps(found))
    return found
