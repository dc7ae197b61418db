"""Does gpt2 in float32 get its published scores through a study?"""

from common import figure, options, study

# From lm-evaluation-harness's issue 2159, and transformers' issue 13761.
PUBLISHED = [
    ("lambada_openai", "acc", 0.3256),
    ("lambada_openai", "perplexity", 40.06),
    ("wikitext", "word_perplexity", 37.37),
]

chosen = options(__doc__, data_dir=None)
results, _ = study(
    chosen.folder,
    "published-scores",
    model="openai-community/gpt2",
    dtype="float32",
    schemes=[],
    modes="eager",
    workloads=[],
    tasks=["lambada_openai", "wikitext"],
    limit=None,
    divergence_tokens=0,
    data_dir=chosen.data_dir,
)
for task, metric, published in PUBLISHED:
    value = figure(results, "baseline", task, metric).value
    print(f"{task} {metric}: {value:.4f}, published {published} ({value / published - 1:+.2%})")
print("Seconds:", {task.task: round(task.seconds) for task in results.scores["baseline"].tasks})
