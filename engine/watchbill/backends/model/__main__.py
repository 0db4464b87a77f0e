from watchbill.backends.adapter.runner import main
from watchbill.backends.model.loop import run_turn

main(run_turn)
