from tests import public_api


def test_public_names_and_signatures_are_those_pinned():
    """A missing line is a break, unless the signature only gained an option: then delete the old line."""
    assert set(public_api.current()) == set(public_api.PINNED.read_text().splitlines())


def test_the_reference_is_up_to_date():
    assert public_api.REFERENCE.read_text() == public_api.reference()
