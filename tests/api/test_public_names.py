from tests.api.surface import LIST, surface


def test_the_code_has_exactly_the_listed_names_and_signatures():
    listed, found = set(LIST.read_text().splitlines()), surface()
    assert not listed - found, (
        "Programs may rely on these. If every call that a line allows still works, as after adding an optional "
        f"argument at its end, delete the line from {LIST.name}:\n" + "\n".join(sorted(listed - found))
    )
    assert not found - listed, (
        "These are new, and will have to stay. Make them private, or run `python -m tests.api.surface`:\n"
        + "\n".join(sorted(found - listed))
    )
