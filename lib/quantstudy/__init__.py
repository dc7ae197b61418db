"""Which quantization should I serve? Measured on real vLLM, answered in one HTML report."""

import sys

from quantstudy.old_paths import OldPaths

sys.meta_path.append(OldPaths())  # last, so that it is asked only for modules that do not exist
