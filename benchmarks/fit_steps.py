"""With the log of one narrow product, how much more KL does `max_size` leave without each of its steps?"""

import json
import random
from unittest import mock

from common import MODEL, describe_kl, options, study, wikitext_openings
from helpers import logs
from quantstudy.config.loader import check_study
from quantstudy.data import calibration
from quantstudy.planning.planner import make_plan
from quantstudy.schemes.writer import samples_for
from transformers import AutoTokenizer

SYSTEM = "You answer the customers of a bicycle shop. Be friendly and practical, and say what to try first."
BIKES = ["road bike", "mountain bike", "folding bike", "cargo bike", "e-bike", "child's bike", "tandem", "gravel bike"]
PARTS = ["chain", "rear brake", "front wheel", "saddle", "left pedal", "derailleur", "headset", "tyre", "fork", "crank"]
FAULTS = ["squeaks", "feels loose", "clicks", "rubs", "keeps slipping", "looks rusty", "wobbles", "is stuck"]
TIMES = ["uphill", "after rain", "when I brake", "in cold weather", "since the last service", "at speed", "on cobbles"]
ASKS = ["What should I do?", "Is it safe to ride?", "Which tools do I need?", "Why is that?", "Can you mend it today?"]


def request(generator):
    bike, part, fault, time, ask = (generator.choice(words) for words in (BIKES, PARTS, FAULTS, TIMES, ASKS))
    question = f"The {part} of my {generator.randint(2, 15)}-year-old {bike} {fault} {time}. {ask}"
    return {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]}


def calibration_file(name, samples):
    """Stores samples as text, so that a scheme can be calibrated on them as on a file of the user's."""
    rows = [{"text": tokenizer.decode(sample)} for sample in samples]
    path = chosen.folder / f"{name}.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"source": path, "samples": len(samples), "length": weights.calibration.length - 4}  # tokens may merge


chosen = options(__doc__, model=MODEL, data_dir=None, size="114MB", requests=64)
generator = random.Random(0)
log = logs.write(chosen.folder / "log.jsonl", [request(generator) for _ in range(1000)])
weights = make_plan(check_study({"model": chosen.model, "log": log, "schemes": "gptq"})).schemes[1].weights
tokenizer = AutoTokenizer.from_pretrained(chosen.model)
text = weights.calibration
unanswered = calibration_file("unanswered", calibration.calibration_samples(text, tokenizer, seed=0))
with mock.patch.object(calibration, "_SHARE_OF_LOG", 1):
    of_log_alone = weights.model_copy(update={"calibration_revision": calibration.calibration_revision(text)})
    unmixed = calibration_file("unmixed", samples_for(of_log_alone, tokenizer, chosen.folder))

WITHOUT = {
    "the-rotation": {"scheme": "auto", "rotate": False},
    "the-log": {"scheme": "auto", "calibration": "builtin"},
    "the-answers": {"scheme": "auto", "calibration": unanswered},
    "other-text": {"scheme": "auto", "calibration": unmixed},
    "the-tables-and-the-rotation": {"scheme": "gptq"},
}
schemes = ["auto", *({"name": name} | entry for name, entry in WITHOUT.items())]
settings = wikitext_openings(chosen.folder, chosen.data_dir)
settings["tasks"].append({"name": "log", "limit": chosen.requests})
results, _ = study(
    chosen.folder, "steps", model=chosen.model, log=log, max_size=chosen.size, schemes=schemes, **settings
)
for task in ("log", "wikitext_openings"):
    print(f"{task}: with every step, KL {describe_kl(results, 'auto', task=task)}")
    for name in WITHOUT:
        print(f"  without {name.replace('-', ' ')}: {describe_kl(results, name, 'auto', task)} times that")
    alone = describe_kl(results, "the-tables-and-the-rotation", "the-rotation", task)
    print(f"  with no rotation, and without the tables: {alone} times that with them")
print({name: round(record.seconds) for name, record in results.quantized.items() if record.seconds})
