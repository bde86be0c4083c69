"""The exceptions that say why a step cannot be compiled as one program."""

from graphkiln.frontends.torch.aten.fallbacks import Unsupported


class Obstacle(Unsupported):
    """The step must fall back. With `needs_eager`, not even pieces of the loss function can be compiled."""

    def __init__(self, why: str, source: str | None = None, needs_eager: bool = False) -> None:
        super().__init__(why)
        self.source, self.needs_eager = source, needs_eager


class SuspectedMistake(Obstacle):
    """The loss function seems to raise. Only running it eagerly gives the user's own exception."""

    def __init__(self, why: str, source: str | None) -> None:
        super().__init__(why, source, needs_eager=True)
