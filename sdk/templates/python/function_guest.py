"""A function for expressions: the domain of an e-mail address."""

from typing import Annotated

from millrace import Reject, function


@function
def domain(email: str | None) -> Annotated[str | None, "VARCHAR(255)"]:
    if email is None:
        return None
    _, sign, rest = email.rpartition("@")
    if not sign:
        raise Reject("the address has no @")
    return rest.lower()
