"""Names that the first form of a dataset's pickle holds. What they stood for is made anew."""


class Job:
    def __init__(self, number: int) -> None:
        pass


class Segment:
    def __init__(self, path: str, create: bool) -> None:
        pass
