task: "builtin_last_word"
class: !function quantstudy.accuracy.as_studied.AsStudied
