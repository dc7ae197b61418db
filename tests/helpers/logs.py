"""Generated logs of requests, with known slices."""

import json
import random

_ASKS = [
    "Explain {} to a child in two sentences.",
    "Give me one surprising fact about {}.",
    "Write a short, friendly note about {} for {}.",
    "What is the most common mistake that people make about {}? Be brief.",
    "Name three things that have to do with {}.",
]
_TOPICS = ["volcanoes", "bread", "bicycles", "the moon", "bees", "libraries", "tides", "chess", "rainbows", "trains"]
_PEOPLE = ["a neighbour", "my teacher", "a new colleague", "an old friend"]
_RUSSIAN_ASKS = [
    "Расскажи, пожалуйста, коротко и простыми словами про {}.",
    "Что самое интересное можно узнать про {}? Ответь одним предложением.",
    "Напиши небольшую заметку для детей про {}.",
]
_RUSSIAN_TOPICS = ["вулканы", "хлеб", "велосипеды", "луну", "библиотеки", "шахматы", "радугу", "поезда"]
_TOWNS = ["Bergen", "Accra", "Quito", "Kyoto", "Graz", "Perth", "Leeds", "Tunis"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a town.",
        "parameters": {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]},
    },
}


def requests(count, russian=0.0, long=0.0, tools=0.0, mark=""):
    """Request bodies, of which these shares are in Russian, about 1,400 tokens long, or have a tool."""
    generator = random.Random(0)
    kinds = [
        kind
        for kind, share in {"russian": russian, "long": long, "tools": tools}.items()
        for _ in range(round(share * count))
    ]
    kinds += ["plain"] * (count - len(kinds))
    generator.shuffle(kinds)
    return [_request(kind, f"{number + 1}. {mark}", generator) for number, kind in enumerate(kinds)]


def _request(kind, opening, generator):
    pick = generator.choice
    text = pick(_ASKS).format(pick(_TOPICS), pick(_PEOPLE))
    if kind == "russian":
        text = pick(_RUSSIAN_ASKS).format(pick(_RUSSIAN_TOPICS))
    if kind == "tools":
        text = f"What is the weather like in {pick(_TOWNS)} today?"
    if kind == "long":
        notes = (f"On day {day} we went to {pick(_TOWNS)} and talked about {pick(_TOPICS)}." for day in range(1, 91))
        text = f"{' '.join(notes)}\n\nWhere did we go on day {generator.randint(1, 90)}?"
    body = {"messages": [{"role": "user", "content": opening + text}], "temperature": 0.7, "metadata": {"route": kind}}
    return body | {"tools": [WEATHER]} if kind == "tools" else body


def write(path, rows):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)
    return str(path)
