"""`attn_implementation="foveal"` for Hugging Face transformers."""

__all__ = ["register"]

_OLDEST, _OLDEST_CONTINUOUS = "5.17", "5.27"


def register() -> None:
    """Let transformers models take `attn_implementation="foveal"`. Calling it again does no harm.

    Every DiNAT runs on foveal from then on, and needs no NATTEN.

    Raises:
        ImportError: transformers is missing or too old.
    """
    advice = f"foveal needs transformers {_OLDEST} or newer for this: pip install 'foveal[transformers]'"
    try:
        import transformers
    except ImportError as error:
        raise ImportError(advice) from error
    if _release(transformers.__version__) < _release(_OLDEST):
        raise ImportError(f"found transformers {transformers.__version__}, but {advice}")
    from ._transformers import NAME, continuous, dinat, models, swin
    from ._transformers.layer import attend
    from ._transformers.masks import make_mask

    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    models.extend()
    dinat.take_over()
    swin.take_over()
    if _release(transformers.__version__) >= _release(_OLDEST_CONTINUOUS):
        continuous.extend()


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
