from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_UNSPECIFIED: _ClassVar[Kind]
    NAME_COUNTS: _ClassVar[Kind]
    NAMES: _ClassVar[Kind]
    CLASS_COUNTS: _ClassVar[Kind]
    HISTOGRAMS: _ClassVar[Kind]
    MOMENTS: _ClassVar[Kind]
    COVARIANCE: _ClassVar[Kind]
    CLASS_MEANS: _ClassVar[Kind]
    USAGE: _ClassVar[Kind]
    ATOMS: _ClassVar[Kind]
    REGRESSION: _ClassVar[Kind]
    VALIDATION: _ClassVar[Kind]
    EVALUATION: _ClassVar[Kind]
    CONSISTENCY: _ClassVar[Kind]
    GRADIENTS: _ClassVar[Kind]
    GRADIENT_HISTOGRAMS: _ClassVar[Kind]
    IMPORTANCE: _ClassVar[Kind]
KIND_UNSPECIFIED: Kind
NAME_COUNTS: Kind
NAMES: Kind
CLASS_COUNTS: Kind
HISTOGRAMS: Kind
MOMENTS: Kind
COVARIANCE: Kind
CLASS_MEANS: Kind
USAGE: Kind
ATOMS: Kind
REGRESSION: Kind
VALIDATION: Kind
EVALUATION: Kind
CONSISTENCY: Kind
GRADIENTS: Kind
GRADIENT_HISTOGRAMS: Kind
IMPORTANCE: Kind

class Frame(_message.Message):
    __slots__ = ("run", "attempt", "sequence", "proof", "step", "kind", "size", "chunk")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    run: str
    attempt: bytes
    sequence: int
    proof: bytes
    step: int
    kind: Kind
    size: int
    chunk: bytes
    def __init__(self, run: _Optional[str] = ..., attempt: _Optional[bytes] = ..., sequence: _Optional[int] = ..., proof: _Optional[bytes] = ..., step: _Optional[int] = ..., kind: _Optional[_Union[Kind, str]] = ..., size: _Optional[int] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("joined", "advanced", "finished", "model_chunk", "failure", "still_encoding")
    JOINED_FIELD_NUMBER: _ClassVar[int]
    ADVANCED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    MODEL_CHUNK_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STILL_ENCODING_FIELD_NUMBER: _ClassVar[int]
    joined: Joined
    advanced: Advanced
    finished: Finished
    model_chunk: bytes
    failure: Failure
    still_encoding: bool
    def __init__(self, joined: _Optional[_Union[Joined, _Mapping]] = ..., advanced: _Optional[_Union[Advanced, _Mapping]] = ..., finished: _Optional[_Union[Finished, _Mapping]] = ..., model_chunk: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., still_encoding: _Optional[bool] = ...) -> None: ...

class Joined(_message.Message):
    __slots__ = ("offer", "nonce", "roster_digest", "states", "checkpoints", "skip_to")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    SKIP_TO_FIELD_NUMBER: _ClassVar[int]
    offer: Offer
    nonce: bytes
    roster_digest: bytes
    states: _containers.RepeatedScalarFieldContainer[int]
    checkpoints: _containers.RepeatedScalarFieldContainer[int]
    skip_to: int
    def __init__(self, offer: _Optional[_Union[Offer, _Mapping]] = ..., nonce: _Optional[bytes] = ..., roster_digest: _Optional[bytes] = ..., states: _Optional[_Iterable[int]] = ..., checkpoints: _Optional[_Iterable[int]] = ..., skip_to: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("label", "columns", "ignored", "image_shape", "numbered", "units", "missing_json", "thinning", "encoder")
    class Column(_message.Message):
        __slots__ = ("name", "kind")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        name: str
        kind: str
        def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ...) -> None: ...
    class Encoder(_message.Message):
        __slots__ = ("kind", "column", "width", "sha256", "name", "revision")
        KIND_FIELD_NUMBER: _ClassVar[int]
        COLUMN_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        SHA256_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        REVISION_FIELD_NUMBER: _ClassVar[int]
        kind: str
        column: str
        width: int
        sha256: str
        name: str
        revision: str
        def __init__(self, kind: _Optional[str] = ..., column: _Optional[str] = ..., width: _Optional[int] = ..., sha256: _Optional[str] = ..., name: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...
    class UnitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LABEL_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IGNORED_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    NUMBERED_FIELD_NUMBER: _ClassVar[int]
    UNITS_FIELD_NUMBER: _ClassVar[int]
    MISSING_JSON_FIELD_NUMBER: _ClassVar[int]
    THINNING_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    label: str
    columns: _containers.RepeatedCompositeFieldContainer[Offer.Column]
    ignored: _containers.RepeatedScalarFieldContainer[str]
    image_shape: _containers.RepeatedScalarFieldContainer[int]
    numbered: int
    units: _containers.ScalarMap[str, str]
    missing_json: str
    thinning: int
    encoder: Offer.Encoder
    def __init__(self, label: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Offer.Column, _Mapping]]] = ..., ignored: _Optional[_Iterable[str]] = ..., image_shape: _Optional[_Iterable[int]] = ..., numbered: _Optional[int] = ..., units: _Optional[_Mapping[str, str]] = ..., missing_json: _Optional[str] = ..., thinning: _Optional[int] = ..., encoder: _Optional[_Union[Offer.Encoder, _Mapping]] = ...) -> None: ...

class Advanced(_message.Message):
    __slots__ = ("stage", "step", "steps", "exchanges", "rounds", "phase_seconds", "phase_bytes", "unreachable")
    class PhaseSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class PhaseBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    PHASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PHASE_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    stage: str
    step: int
    steps: int
    exchanges: int
    rounds: int
    phase_seconds: _containers.ScalarMap[str, float]
    phase_bytes: _containers.ScalarMap[str, int]
    unreachable: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stage: _Optional[str] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., exchanges: _Optional[int] = ..., rounds: _Optional[int] = ..., phase_seconds: _Optional[_Mapping[str, float]] = ..., phase_bytes: _Optional[_Mapping[str, int]] = ..., unreachable: _Optional[_Iterable[str]] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("evaluation_json", "notes", "details", "cohort_json")
    EVALUATION_JSON_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    COHORT_JSON_FIELD_NUMBER: _ClassVar[int]
    evaluation_json: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    details: _containers.RepeatedScalarFieldContainer[str]
    cohort_json: str
    def __init__(self, evaluation_json: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ..., details: _Optional[_Iterable[str]] = ..., cohort_json: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("cause", "text")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REFUSED: _ClassVar[Failure.Cause]
        BUSY: _ClassVar[Failure.Cause]
        LINK: _ClassVar[Failure.Cause]
    REFUSED: Failure.Cause
    BUSY: Failure.Cause
    LINK: Failure.Cause
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    cause: Failure.Cause
    text: str
    def __init__(self, cause: _Optional[_Union[Failure.Cause, str]] = ..., text: _Optional[str] = ...) -> None: ...

class Checked(_message.Message):
    __slots__ = ("report", "unreachable")
    class UnreachableEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REPORT_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    report: Report
    unreachable: _containers.ScalarMap[str, str]
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., unreachable: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SiteStatus(_message.Message):
    __slots__ = ("run", "stage", "phase", "step", "waiting_for")
    RUN_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    run: str
    stage: str
    phase: str
    step: int
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[str] = ..., stage: _Optional[str] = ..., phase: _Optional[str] = ..., step: _Optional[int] = ..., waiting_for: _Optional[_Iterable[str]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("join", "start", "advance", "finish")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    join: Join
    start: Start
    advance: Advance
    finish: Finish
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., advance: _Optional[_Union[Advance, _Mapping]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("protocol", "run", "token", "job_json", "sites", "model_copy", "release", "model")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    JOB_JSON_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    MODEL_COPY_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    run: str
    token: bytes
    job_json: str
    sites: _containers.RepeatedScalarFieldContainer[str]
    model_copy: bool
    release: str
    model: bytes
    def __init__(self, protocol: _Optional[int] = ..., run: _Optional[str] = ..., token: _Optional[bytes] = ..., job_json: _Optional[str] = ..., sites: _Optional[_Iterable[str]] = ..., model_copy: _Optional[bool] = ..., release: _Optional[str] = ..., model: _Optional[bytes] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("columns_json", "plan_json", "nonces", "step", "skip_to")
    class NoncesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    COLUMNS_JSON_FIELD_NUMBER: _ClassVar[int]
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    NONCES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SKIP_TO_FIELD_NUMBER: _ClassVar[int]
    columns_json: str
    plan_json: str
    nonces: _containers.ScalarMap[str, bytes]
    step: int
    skip_to: int
    def __init__(self, columns_json: _Optional[str] = ..., plan_json: _Optional[str] = ..., nonces: _Optional[_Mapping[str, bytes]] = ..., step: _Optional[int] = ..., skip_to: _Optional[int] = ...) -> None: ...

class Advance(_message.Message):
    __slots__ = ("step", "phases", "checkpoint", "safe_step", "answer_early")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SAFE_STEP_FIELD_NUMBER: _ClassVar[int]
    ANSWER_EARLY_FIELD_NUMBER: _ClassVar[int]
    step: int
    phases: _containers.RepeatedScalarFieldContainer[str]
    checkpoint: bool
    safe_step: int
    answer_early: bool
    def __init__(self, step: _Optional[int] = ..., phases: _Optional[_Iterable[str]] = ..., checkpoint: _Optional[bool] = ..., safe_step: _Optional[int] = ..., answer_early: _Optional[bool] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("run_record_json", "send_model")
    RUN_RECORD_JSON_FIELD_NUMBER: _ClassVar[int]
    SEND_MODEL_FIELD_NUMBER: _ClassVar[int]
    run_record_json: str
    send_model: bool
    def __init__(self, run_record_json: _Optional[str] = ..., send_model: _Optional[bool] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
