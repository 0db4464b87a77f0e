from watchbill.backends.acp.bridge import run_turn
from watchbill.backends.adapter.runner import main

main(run_turn)
