"""Writes `phone` in its international form, and adds its `country`. Needs `phonenumbers`."""

from dataclasses import dataclass
from typing import Annotated

import phonenumbers
from millrace import Reject, transform


@dataclass
class Config:
    # Where a number without a country code is from.
    region: str = "US"


@dataclass
class Contact:
    phone: str | None


@dataclass
class Normalised:
    phone: Annotated[str | None, "VARCHAR(20)"]
    country: Annotated[str | None, "VARCHAR(3)"]


@transform
def normalise(contact: Contact, config: Config) -> Normalised:
    if contact.phone is None:
        return Normalised(None, None)
    number = phonenumbers.parse(contact.phone, config.region)
    if not phonenumbers.is_valid_number(number):
        raise Reject("no such phone number can exist")
    return Normalised(
        phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164),
        phonenumbers.region_code_for_number(number),
    )
