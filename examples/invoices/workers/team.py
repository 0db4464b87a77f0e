"""The example's team. A worker gets its prompt on stdin, and what it prints is its result.

The bookkeeper has two faults on purpose, to show what Watchbill does about them.
"""

import csv
import os
import re
import sys
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path


def convert_invoices(prompt):
    source = re.search(r"Convert (\S+)", prompt)[1]
    lines = Path(source).read_text().splitlines()
    is_german = ";" in lines[0]
    if is_german and "IDLE_TIMEOUT" not in prompt:
        time.sleep(3600)  # Hangs, until it is killed and resumed with the reason.
    rows = list(csv.DictReader(lines, delimiter=";" if is_german else ","))
    if "CHECK_FAILED" in prompt:  # Overlooks repeated invoices, until a check fails.
        rows = list({row["invoice"]: row for row in rows}.values())
    writer = csv.DictWriter(sys.stdout, ["invoice", "customer", "amount"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        amount = row["amount"].replace("." if is_german else ",", "").replace(",", ".")
        writer.writerow({**row, "amount": amount})


def summarize_invoices(prompt):
    totals = Counter()
    for result in Path(os.environ["WATCHBILL_OUTPUTS"]).iterdir():  # One from each bookkeeper.
        for row in csv.DictReader(result.read_text().splitlines()):
            totals[row["customer"]] += Decimal(row["amount"])
    report = "".join(f"- {customer}: {total}\n" for customer, total in totals.most_common())
    Path("report.md").write_text(report)
    print(report, end="")


AGENTS = {"bookkeeper": convert_invoices, "analyst": summarize_invoices}
AGENTS[os.environ["WATCHBILL_AGENT"]](sys.stdin.read())
