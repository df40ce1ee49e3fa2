"""Adds the column `domain` to a table that has `email`."""

from dataclasses import dataclass
from typing import Annotated

from millrace import Reject, transform


@dataclass
class Config:
    lowercase: bool = True


@dataclass
class Person:
    """The columns to read."""

    email: str | None


@dataclass
class Added:
    """The columns to write. All others pass through."""

    domain: Annotated[str | None, "VARCHAR(255)"]


@transform
def add_domain(person: Person, config: Config) -> Added:
    if person.email is None:
        return Added(domain=None)
    _, sign, domain = person.email.rpartition("@")
    if not sign:
        raise Reject("the address has no @")
    return Added(domain=domain.lower() if config.lowercase else domain)
