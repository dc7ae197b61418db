task: "lambada_openai"
class: !function quantstudy.accuracy.as_studied.AsStudied
