"""The file that `dldepth calibrate` writes, and that --hardware reads."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model, field_validator

from dl_depth.engine.graph.card import Calibration, Hardware
from dl_depth.features.hardware.cards import parse_amount
from dl_depth.features.hardware.speeds import constants, forward_kind
from dl_depth.support.files import read_yaml
from dl_depth.support.validation import Section, checked, no_truth_value, validate

KINDS = [kind for kind in constants()["kinds"] if forward_kind(kind) == kind]
_Rate = Annotated[float, Field(ge=1e-6, le=1e12), BeforeValidator(no_truth_value)]
_Microseconds = Annotated[float, Field(ge=0, le=1e6), BeforeValidator(no_truth_value)]


class Speed(Section):
    work: Annotated[_Rate, Field(description="Billions a second: of FLOPs for products, and otherwise of elements")]
    bytes: Annotated[_Rate, Field(description="GB/s")]


_FIELDS: dict[str, Any] = dict.fromkeys(KINDS, (Speed, ...))
Speeds: Any = create_model("Speeds", __base__=Section, **_FIELDS)


class CalibrationFile(Section):
    """How fast one device runs each kind of kernel."""

    schema_version: Annotated[int, Field(ge=1, le=1)] = 1
    name: Annotated[str, Field(min_length=1), BeforeValidator(lambda name: str(name or "").strip())]
    measured_with: str = ""
    memory: Annotated[str, Field(description="Such as 8GB")]
    sms: Annotated[int | None, Field(ge=1, le=10**6, description="Of a GPU; a CPU has none")] = None
    capability: Annotated[float | None, Field(gt=0, le=100, description="CUDA's compute capability")] = None
    launch_us: Annotated[_Microseconds, Field(description="That the host takes while a GPU works")] = 0
    kernel_us: Annotated[_Microseconds, Field(description="That each kernel takes beyond its work")]
    float32: Speeds
    float16: Speeds | None = None

    @field_validator("memory")
    @classmethod
    def _is_a_size(cls, text: str) -> str:
        checked(parse_amount, text, "memory")
        return text

    def hardware(self) -> Hardware:
        """Returns the calibrated device. Its peak rates are the best that any kind of kernel reached."""
        speeds = {}  # by dtype and kind, the work and the bytes in a second
        for dtype in ("float32", "float16"):
            if table := getattr(self, dtype):
                speeds[dtype] = {kind: (1e9 * speed.work, 1e9 * speed.bytes) for kind, speed in table}
        rates = {dtype: round(max(table["matmul"][0], table["convolution"][0])) for dtype, table in speeds.items()}
        if "float16" in rates:
            rates["bfloat16"] = rates["float16"]
        return Hardware(
            name=self.name,
            flops_per_second=rates,
            bytes_per_second=round(max(nbytes for table in speeds.values() for _, nbytes in table.values())),
            memory_bytes=parse_amount(self.memory, "memory"),
            capability=self.capability,
            sms=self.sms,
            calibration=Calibration(self.launch_us / 1e6, self.kernel_us / 1e6, speeds),
        )

    def text(self) -> str:
        """Returns the file's YAML, under a line that gives the units."""
        import yaml

        legend = "# work: billions of FLOPs a second for products, and otherwise of elements. bytes: GB/s.\n"
        return legend + yaml.safe_dump(self.model_dump(exclude_none=True), sort_keys=False, default_flow_style=None)


def read_calibration(path: Path) -> Hardware:
    return validate(CalibrationFile, read_yaml(path, ("name", "memory")), "a calibration").hardware()
