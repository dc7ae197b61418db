task: "builtin_perplexity"
class: !function quantstudy.accuracy.as_studied.AsStudied
