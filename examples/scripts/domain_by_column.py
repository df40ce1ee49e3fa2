"""Adds the column `domain` to a table that has `email`, with one call for each batch."""

from dataclasses import dataclass
from typing import Annotated

from millrace import Reject, transform

NO_SIGN = Reject("the address has no @")


@dataclass
class People:
    email: list[str | None]


@dataclass
class Added:
    domain: Annotated[list[str | Reject | None], "VARCHAR(255)"]


@transform
def add_domains(people: People) -> Added:
    return Added(
        [
            None if email is None else email.rpartition("@")[2].lower() if "@" in email else NO_SIGN
            for email in people.email
        ]
    )
