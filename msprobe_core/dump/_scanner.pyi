def scan(lines: bytes, /) -> tuple[list[bytes], list[bytes], list[int], list[bytes], list[int]] | None:
    """For each line its head, its form and its number of tensors; and for each tensor its text and where that starts.

    A head is the JSON of `[name, module, parent or forward, position]`. None if a line is not a name and an object.
    """
