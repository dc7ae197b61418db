"""Why a variant is as fast as it is, from what its kernel does on this machine, and what would make it faster."""

from quantstudy.analysis.frames import Results
from quantstudy.analysis.goals import lightest
from quantstudy.analysis.intervals import Interval
from quantstudy.hardware import Machine
from quantstudy.report.cells import MISSING
from quantstudy.report.wording import with_interval
from quantstudy.runs.records import Proof, VariantKey
from quantstudy.schemes.catalogue import method_of
from quantstudy.schemes.scheme import Scheme
from quantstudy.schemes.search import Search
from quantstudy.serving.command import INT8_ACTIVATIONS

Explanation = tuple[str, str]  # the cause and the remedy


def explain_speed(results: Results, key: VariantKey) -> Explanation:
    proof = results.proof(key)
    if not (proof and proof.layers):
        return "Its kernel was not proved.", MISSING
    cause, remedy = _by_kernel(results.plan.scheme(key.scheme), proof, results.machine)
    if results.machine.gpus and key.mode == "eager":
        cause += " Without CUDA graphs, the host launches every kernel, and the GPU waits between them."
        remedy = f"Serve it compiled. {remedy}"
    elif gain := _gain_from_compiling(results, key):
        remedy = f"Compiling makes it {with_interval(gain, 'x')} as fast. {remedy}"
    return cause, remedy.strip() or MISSING


def _gain_from_compiling(results: Results, key: VariantKey) -> Interval | None:
    workload = lightest(results)
    if not workload or key.mode == "compiled":
        return None
    rows = results.pick(workload.name, "compile_speedup").query("scheme == @key.scheme and low > 1")
    return next((Interval(row.value, row.low, row.high) for row in rows.itertuples()), None)


def _by_kernel(scheme: Scheme, proof: Proof, machine: Machine) -> Explanation:
    kernel = proof.kernel.lower()
    method = method_of(scheme.weights)
    if not proof.quantized_share:
        return _unquantized(proof, machine)
    if scheme.weights.search:
        return _mixed(scheme.weights.search)
    if not machine.gpus and ("fp8" in kernel or "float8" in kernel):
        return (
            "This processor has no FP8 arithmetic, so the kernel is emulated: it converts every weight at every call.",
            "On a CPU, use `w8a8` or `smoothquant` for 8 bits. FP8 is for GPUs of capability 8.9 or more.",
        )
    if "bitsandbytes" in kernel:
        return (
            "bitsandbytes is built to save memory. Around each product it unpacks weights or sets outliers aside.",
            "`gptq` or `w8a8` has about this size, and a kernel that is built for speed.",
        )
    if method and method.weight_only_below and machine.gpus and machine.capability < method.weight_only_below:
        return (
            "This GPU has no arithmetic in this format, so it reads fewer bytes and still multiplies in 16 bits.",
            f"Under load it gains more on a GPU of capability {'.'.join(map(str, method.weight_only_below))} or more.",
        )
    if "int8 activations" in kernel:
        return "It reads a quarter of the bytes, rounds its activations to int8, and multiplies those with AMX.", ""
    if "cpuwna16" in kernel and not machine.has_amx:
        return (
            "Without AMX, vLLM's kernel unpacks every weight to 16 bits at each step. A prompt or a batch shares that "
            "work, but for one user's next token it can cost more than the smaller weights save.",
            "`int4wo` has a kernel that decodes faster, and loses more accuracy. At 8 bits, try `smoothquant`.",
        )
    if "int4" in kernel or (scheme.weights.stored_bits or 16) < 5:
        return _four_bits(scheme, machine)
    if "torchao" in kernel:
        return _torchao(scheme, proof)
    return _eight_bits(kernel, machine)


def _unquantized(proof: Proof, machine: Machine) -> Explanation:
    if not machine.gpus and not machine.has_native_bfloat16 and proof.dtype != "float32":
        return (
            f"This processor has no {proof.dtype} arithmetic, so every product is emulated.",
            "Use a processor with AMX or AVX-512 BF16. `float32` multiplies faster here, but reads twice the bytes.",
        )
    return f"It multiplies in {proof.dtype}, which this device has built in, and reads every byte for each token.", ""


def _four_bits(scheme: Scheme, machine: Machine) -> Explanation:
    method = method_of(scheme.weights)
    if method and method.quantizes_activations:
        return "It reads a quarter of the bytes, and multiplies in 4 bits.", ""
    cause = (
        "It reads a quarter of the bytes, which helps decoding. It unpacks them to multiply, so a long prompt or a "
        "large batch gains less, or loses."
    )
    if machine.has_amx and scheme.weights.packing.in_int32:
        return cause, f"An entry with `env: {{{INT8_ACTIVATIONS}: 1}}` multiplies in int8, at some cost in accuracy."
    return cause, f"For long prompts or many users, try `{'fp8' if machine.gpus else 'smoothquant'}`."


def _torchao(scheme: Scheme, proof: Proof) -> Explanation:
    method = method_of(scheme.weights)
    if proof.compiled:
        return "torch.compile fuses the conversions into the product, so it reads only the quantized weights.", ""
    if method and method.quantizes_activations:
        cause = "Uncompiled, torchao quantizes each layer's input and scales its output in many small steps."
    else:
        cause = "Uncompiled, torchao converts each whole weight matrix back at every call, and then multiplies."
    return cause, "torchao is made for torch.compile. Without it, use `w8a8`."


def _eight_bits(kernel: str, machine: Machine) -> Explanation:
    if "int8" in kernel and machine.lacks_vnni:
        return (
            "It reads half the bytes and multiplies in int8, which without VNNI takes three instructions for one.",
            "A processor with VNNI or AMX gains more.",
        )
    if "int8" in kernel or "fp8" in kernel:
        return "It reads half the bytes, and multiplies in 8 bits, which helps prompts and large batches too.", ""
    return "It reads fewer bytes, which helps decoding, and multiplies in 16 bits.", "For many users, try `w8a8`."


def _mixed(search: Search) -> Explanation:
    cause = "Each layer runs the kernel of its own format, so its speed lies between those of its formats."
    if not search.slowness:
        return cause, "Without `bits`, `auto` times each format and prefers the fast ones."
    fastest = min(search.slowness, key=search.slowness.__getitem__)
    if fastest.startswith(("w4a16", "int4")):
        return cause, "int4 was the fastest format here, and a lower budget leaves more layers in it."
    return cause, f"The fastest format here was that of `{fastest}`, which is larger."
