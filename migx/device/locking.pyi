from collections.abc import Callable

class Mutex:
    def __call__[F: Callable[..., object]](self, function: F) -> F: ...
