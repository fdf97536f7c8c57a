"""From the `data` setting to a data set."""

from pathlib import Path

from fedrbn_ray._data.builtin import load_builtin
from fedrbn_ray._data.dataset import Dataset, assemble
from fedrbn_ray._data.fedbn_digits import DIGIT_CLASSES, load_fedbn_digits
from fedrbn_ray._errors import InputError
from fedrbn_ray._settings.schema import BUILTIN


def load_dataset(data: str, image_size: int) -> Dataset:
    if data == BUILTIN:
        return assemble(load_builtin(), DIGIT_CLASSES, image_size)
    folder = Path(data).expanduser()
    try:
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise InputError(f"the data folder {data} {problem}")
        return assemble(load_fedbn_digits(folder), DIGIT_CLASSES, image_size)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
