"""PT2E quantisation, in torchao: prepare and convert with their inner steps, and moving between train and eval."""

import contextlib
from types import ModuleType

from fxlab.graph._torch import hooks, watching
from fxlab.recording.calls import unchanged, watching_calls
from fxlab.recording.recorder import Recorder

STAGE = "pt2e"
_PREPARE = ("prepare_pt2e", "prepare_qat_pt2e")
_FUNCTIONS = {
    "torchao.quantization.pt2e.quantize_pt2e": (
        *_PREPARE,
        *("_fuse_conv_bn_", "_fuse_linear_bn_", "_fuse_conv_bn_qat", "prepare"),
        *("convert_pt2e", "_convert_to_reference_decomposed_fx", "_fold_conv_bn_qat", "constant_fold"),
        "reference_representation_rewrite",
    ),
    "torchao.quantization.pt2e.export_utils": (
        *("_move_exported_model_to_eval", "_move_exported_model_to_train"),
        *("_replace_dropout", "_replace_batchnorm"),
    ),
}


def start(recorder: Recorder, watch: watching.Watch) -> None:
    def prepare(inner: watching.Inner, model: object, quantizer: object) -> object:
        with contextlib.ExitStack() as methods:
            for name in ("transform_for_annotation", "annotate"):
                methods.enter_context(watching_calls(recorder, watch, getattr(quantizer, name, None), unchanged, STAGE))
            return inner(model, quantizer)

    @watch.contained()
    def notice(module: ModuleType) -> None:
        for name in _FUNCTIONS[module.__name__]:
            if function := getattr(module, name, None):  # they vary by version
                watch.blocks.enter_context(watching_calls(recorder, watch, function, unchanged, STAGE))
                if name in _PREPARE:
                    watch.hook(function, prepare)

    watch.blocks.enter_context(hooks.when_imported(_FUNCTIONS, notice))
