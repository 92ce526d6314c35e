"""Write the JSQuAD file that is given as two tables: paragraphs.csv, and questions.csv with each one's paragraph."""

import csv
import json
import sys
from pathlib import Path

paragraphs, questions = [("id", "text")], [("question", "context")]
for article in json.loads(Path(sys.argv[1]).read_bytes())["data"]:
    for number, paragraph in enumerate(article["paragraphs"], 1):
        text = paragraph["context"].replace(" [SEP] ", "\n")  # The article's title comes first.
        paragraphs.append((f"{article['title']}/{number}", text))
        questions += [(one["question"], text) for one in paragraph["qas"]]

for name, rows in [("paragraphs.csv", paragraphs), ("questions.csv", questions)]:
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
