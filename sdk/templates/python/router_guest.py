"""Sends people to one of two tables, by their `email`."""

from dataclasses import dataclass

from millrace import router

STAFF, CUSTOMERS = "crm.staff", "crm.customers"


@dataclass
class Config:
    domain: str = "example.com"


@dataclass
class Person:
    """The columns to read."""

    email: str | None


@router(tables=[STAFF, CUSTOMERS])
def by_domain(person: Person, config: Config) -> str:
    is_staff = (person.email or "").lower().endswith(f"@{config.domain}")
    return STAFF if is_staff else CUSTOMERS
