"""Actions for `support.ranks` that compile a trainer's models by another backend than Inductor."""

from rljob.consumer.compiler import Compiler
from rljob.consumer.self_check import check_compiled


def compile_with(trainer, backend):
    """Compiles and checks each model, as at start-up."""
    for model in dict.fromkeys(trainer.models.values()):
        model.compiler = Compiler(backend)
        trainer.notices += check_compiled(model, trainer.packed, 48)
