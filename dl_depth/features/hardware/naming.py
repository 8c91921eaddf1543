"""What --hardware names: an accelerator from the data file, a calibration, or three figures."""

from pathlib import Path

from dl_depth.engine.graph.card import Hardware
from dl_depth.features.hardware.cards import accelerators, from_figures, is_calibration, names_of
from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import bare_name

_EXAMPLE = "989TFLOPs,3.35TB/s,80GB"


def parse_hardware(text: str | Hardware, option: str = "--hardware") -> Hardware:
    """Returns the device that the text names. An error speaks of the `option` that it was given to.

    >>> parse_hardware("8GB, 1 TFLOP/s, 10GB/s").bytes_per_second, parse_hardware("RTX 4090").capability
    (10000000000, 8.9)
    """
    if isinstance(text, Hardware):
        return text
    text = str(text).strip()
    if is_calibration(text):
        from dl_depth.features.hardware.calibrations import read_calibration

        return read_calibration(Path(text).expanduser())
    if "," in text:
        try:
            return from_figures(text)
        except DlDepthError as cause:
            raise DlDepthError(f"Cannot read --hardware {text!r}: {cause}. Write it like {_EXAMPLE}.") from cause
    known = accelerators()
    for key, hardware in known.items():
        if bare_name(text) in map(bare_name, names_of(key)):
            return hardware
    alternative = "size, as in 24GB" if option == "--fit" else f"calibration.yaml, or three figures as in {_EXAMPLE}"
    raise DlDepthError(
        f"Unknown hardware {text!r}.{did_you_mean(text, known)} Use {listed(known, 'or', len(known))}; or "
        f"give a {alternative}."
    )
