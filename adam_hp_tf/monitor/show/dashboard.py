"""The layout of TensorBoard's Custom Scalars tab."""

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.util.tensor_util import make_tensor_proto


def _lines(title: str, *patterns: str) -> layout_pb2.Chart:
    tags = [f"^{pattern}$" for pattern in patterns]
    return layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=tags))


def _band(title: str, name: str) -> layout_pb2.Chart:
    content = layout_pb2.MarginChartContent
    series = content.Series(value=f"{name}/mean", lower=f"{name}/min", upper=f"{name}/max")
    return layout_pb2.Chart(title=title, margin=content(series=[series]))


def layout() -> Summary:
    """The patterns name no layer, so that no layer's name is read as a pattern."""
    categories = {
        "The paper's quantities": [
            _lines("‖∇f(x_s)‖", "gradient/norm"),
            _band("b_s: mean and range", "b"),
            _band("Momentum ratio: mean and range", "momentum_ratio"),
            _lines("‖∇f‖²: mean and maximum", "gradient/(mean|max)_norm_sq"),
        ],
        "By layer": [
            _lines("Gradient norm", "layers/.+/gradient_norm"),
            _lines("Mean b", "layers/.+/b"),
            _lines("Mean momentum ratio", "layers/.+/momentum_ratio"),
        ],
        "Noise and steps": [
            _lines("Variance and ‖∇f‖²", "noise/variance", "gradient/norm_sq"),
            _lines("σ₀ and σ₁", "noise/sigma[01]"),
            _lines("Noise scale, in examples", "noise/scale"),
            _lines("η_s and the longest step", "update/.+"),
        ],
    }
    proto = layout_pb2.Layout(
        category=[layout_pb2.Category(title=k, chart=charts) for k, charts in categories.items()]
    )
    value = Summary.Value(
        tag=metadata.CONFIG_SUMMARY_TAG,
        metadata=metadata.create_summary_metadata(),
        tensor=make_tensor_proto(proto.SerializeToString()),
    )
    return Summary(value=[value])
