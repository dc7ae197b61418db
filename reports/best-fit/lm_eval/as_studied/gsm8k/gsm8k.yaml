task: "gsm8k"
class: !function quantstudy.accuracy.as_studied.AsStudied
