task: "arc_easy"
class: !function quantstudy.accuracy.as_studied.AsStudied
