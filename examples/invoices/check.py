"""Passes if the task's result adds up to the total that its office reported."""

import csv
import json
import os
import sys
from decimal import Decimal
from pathlib import Path

office = os.environ["WATCHBILL_TASK"]
reported = Decimal(json.loads(Path("data/totals.json").read_text())[office])
rows = csv.DictReader(Path(os.environ["WATCHBILL_OUTPUTS"], office).read_text().splitlines())
total = sum(Decimal(row["amount"]) for row in rows)
if total != reported:
    sys.exit(f"the invoices add up to {total}, but the office reported {reported}")
