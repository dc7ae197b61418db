"""Keeping secrets out of all that is stored or shown.

A value that may be secret is replaced by a reference, `${NAME}`, as a study is read. The value itself travels in the
environment of the study's processes, and is put back only as a server starts.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

VAULT = "QUANTSTUDY_SECRETS"
Secrets = dict[str, str]  # by the name in their reference

_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_CREDENTIAL_VARIABLE = re.compile(r"SECRET|PASSW|CREDENTIAL|(TOKEN|KEY|KEY_ID|PASS|AUTH|_PAT|_PIN|_PWD)(_\d+)?$", re.I)
# Narrower, as arguments also name a tokenizer's tokens and a compiler's passes.
_CREDENTIAL_KEY = re.compile(
    r"(secret|password|credentials?|authorization|(access|api|secret|private|^)[_-]?key(_id)?"
    r"|(hf|auth|access|api|session|^)[_-]?token)$",
    re.I,
)
_FREE_FORM_KEY = re.compile(r"(extra_config|additional_config|headers)($|\.)")  # vLLM hands these to plugins unread
_LIBRARY_VARIABLE = re.compile(r"(VLLM|TORCH\w*?|PYTORCH|TRITON|CUDA|NCCL|GLOO|G?OMP|KMP|MKL|ONEDNN|DNNL)_\w+")
_SETTING_ENDING = re.compile(
    r"_(BACKEND|KERNELS|BIND|LEVEL|DEBUG|CONF|ISA|MODE|METHOD|DTYPE|POLICY|PLACES|AFFINITY|IFNAME|ALGO|PROTO|LOGS"
    r"|ORDER|LAYOUT|QUANTIZATION|PLUGINS|DIR|PATH|ROOT|HOME)$"
)
_TOOL_VARIABLES = ("CC", "CXX", "PATH", "PYTHONPATH", "LD_PRELOAD", "LD_LIBRARY_PATH", "HF_HOME", "TMPDIR")
_SWITCH = re.compile(r"|-?\d{1,3}(\.\d+)?|true|false|yes|no|on|off|auto|none", re.I)
_IN_TEXT = re.compile(
    r"(?<=://)[^\s/@'\"$]*(:[^\s@'\"$]*)?(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]*(token|key|secret|password|signature|sig|credential)=[^\s&'\"$]+"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|\bhf_[A-Za-z0-9]{20,}",
    re.I,
)
_URL_WITH_MORE = re.compile(r"://\S*[@?]")
_SHORTEST_SECRET = 4
_UNMISTAKABLE = 8  # characters. A shorter value is replaced only as a whole word


def conceal(value: Any, found: Secrets, key: str = "", within: str = "") -> Any:
    """A study's values, with references in place of what may be secret in `env` and `engine_args`. Fills `found`."""
    if isinstance(value, dict):
        is_free_form = within == "engine_args" and _FREE_FORM_KEY.search(key)
        inner = "free-form" if is_free_form else within or (key if key in ("env", "engine_args") else "")
        return {name: conceal(item, found, str(name), inner) for name, item in value.items()}
    if isinstance(value, list):
        return [conceal(item, found, key, within) for item in value]
    if (
        not within
        or isinstance(value, bool | None)
        or _REFERENCE.search(str(value))
        or _is_harmless(key, value, within)
    ):
        return value
    stem = key if within == "env" else re.sub(r"\W|^(?=\d)", "_", key).upper()
    names = [stem, *(f"{stem}_{number}" for number in range(2, len(found) + 2))]
    name = next(name for name in names if found.setdefault(name, str(value)) == str(value))
    return f"${{{name}}}"


def _is_harmless(key: str, value: Any, within: str) -> bool:
    text = str(value)
    if _URL_WITH_MORE.search(text) or _IN_TEXT.search(text):
        return False
    if within != "env":
        is_free_text = within == "free-form" or _FREE_FORM_KEY.search(key)
        return not (is_credential_key(key) or (is_free_text and isinstance(value, str) and not _SWITCH.fullmatch(text)))
    if _CREDENTIAL_VARIABLE.search(key):
        return text in ("", "0", "1")
    is_setting = _LIBRARY_VARIABLE.fullmatch(key) and (_SETTING_ENDING.search(key) or re.fullmatch(r"[\d.,|-]+", text))
    return bool(is_setting or key in _TOOL_VARIABLES or _SWITCH.fullmatch(text))


def is_credential_key(key: str) -> bool:
    return bool(_CREDENTIAL_KEY.search(key))


def keep(found: Secrets) -> None:
    """Gives these secrets to this process, and to those that it starts from now on."""
    if found:
        os.environ[VAULT] = json.dumps(kept() | found)


def kept() -> Secrets:
    return json.loads(os.environ.get(VAULT, "{}"))


def references_in(value: Any) -> list[str]:
    return list(dict.fromkeys(_REFERENCE.findall(json.dumps(value, default=str))))


def value_of(name: str) -> str | None:
    """What a reference stands for: the value that a study gave, or else the shell's variable."""
    return kept().get(name, os.environ.get(name))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A study's values, with `change` applied to each text among them."""
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _substituted(value: Any, replacement: Callable[[str], str]) -> Any:
    def in_text(text: str) -> str:
        is_json = text.startswith(('{"', '["'))
        return _REFERENCE.sub(lambda at: json.dumps(replacement(at[1]))[1:-1] if is_json else replacement(at[1]), text)

    return with_texts(value, in_text)


def revealed(value: Any) -> Any:
    """Replaces each reference by its value, for a process that needs it. A reference without a value stays."""
    return _substituted(value, lambda name: f"${{{name}}}" if (secret := value_of(name)) is None else secret)


def fingerprinted(value: Any) -> Any:
    """Replaces each reference by a hash, so that a cache key follows a hidden setting but not a renewed credential.

    The hash is slow and short, so that it gives no secret away.
    """

    def fingerprint(name: str) -> str:
        text = "" if _CREDENTIAL_VARIABLE.search(name) else _IN_TEXT.sub("", value_of(name) or "")
        return hashlib.scrypt(text.encode(), salt=b"quantstudy", n=2**12, r=8, p=1, dklen=3).hex()

    return _substituted(value, fingerprint)


def shell_word(text: str) -> str:
    """Quotes a text for a shell, which fills in each reference or stops."""
    parts = _REFERENCE.split(text)
    words = [f'"${{{part}:?}}"' if place % 2 else shlex.quote(part) for place, part in enumerate(parts) if part]
    return "".join(words) or "''"


def known_secrets() -> Secrets:
    """The study's secrets, and those of the shell's variables that are named like credentials."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _CREDENTIAL_VARIABLE.search(name) and len(value) >= _UNMISTAKABLE and not Path(value[:200]).is_absolute()
    }
    return {name: value for name, value in (inherited | kept()).items() if name != VAULT}


def scrubber(secrets: Secrets) -> Callable[[str], str]:
    """A function that takes these secrets out of a text, and whatever else looks like a credential."""
    names = {form: name for name, secret in secrets.items() for form in _forms_of(secret)}
    patterns = [
        re.escape(form) if len(form) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(names, key=len, reverse=True)
    ]
    known = re.compile("|".join(patterns) or "(?!)")
    return lambda text: _IN_TEXT.sub("***", known.sub(lambda found: f"${{{names[found[0]]}}}", text))


def _forms_of(secret: str) -> Iterable[str]:
    """The forms in which programs print a secret: a line at a time, escaped, or only a URL's password."""
    parts = [secret, *secret.splitlines(), *(re.split("[:=]", found[0])[-1] for found in _IN_TEXT.finditer(secret))]
    forms = {form for part in parts for form in (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe=""))}
    return [form for form in forms if len(form) >= _SHORTEST_SECRET]


def scrub(text: str) -> str:
    return scrubber(known_secrets())(text)
