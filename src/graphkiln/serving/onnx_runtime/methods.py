"""The methods of ONNX Runtime's `InferenceSession` that need nothing of a session but `run`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln.serving.onnx_runtime.io_binding import IOBinding, ort_value
from graphkiln.serving.onnx_runtime.settings import CPU, review_providers


class Metadata(NamedTuple):
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


class OnnxRuntimeMethods(ABC):
    # Clients read these two under ONNX Runtime's names for them.
    _model_path: str | None = None
    _sess_options: Any = None

    @abstractmethod
    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Gives a list of the outputs."""

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return list(map(ort_value, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding.run(run_options)

    def get_session_options(self) -> Any:
        from onnxruntime import SessionOptions

        return self._sess_options or SessionOptions()

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: object = None) -> None:
        review_providers(providers)

    def disable_fallback(self) -> None:  # noqa: B027
        """There is one provider, so nothing falls back either way."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No profile is written, as when ONNX Runtime's profiling is off. See `graphkiln.profile`."""
        return ""
