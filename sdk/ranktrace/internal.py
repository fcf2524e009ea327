"""All that ranktrace's other packages may use of the SDK, besides what is public. It is not for applications."""

from ranktrace import _description as description
from ranktrace import _held as held
from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import computed
from ranktrace._candidates.fields import (
    PARENT_FIELDS,
    UnreadableError,
    candidate,
    contents,
    field_of,
    text_of,
    with_score,
)
from ranktrace._candidates.shapes import Reader
from ranktrace._capture import context
from ranktrace._capture.arguments import Held, names_query, query_in, receive
from ranktrace._capture.context import Stop
from ranktrace._capture.decorators import traced_operator
from ranktrace._capture.finalize import given_query
from ranktrace._capture.origin import COMPONENT, STOCK_COMPONENT, vouch
from ranktrace._capture.positions import POSITIONS, SCORES, TEXTS
from ranktrace._capture.recorder import admit, start_aside
from ranktrace._capture.replies import answer_in
from ranktrace._capture.search import (
    ActiveCall,
    ActiveSearch,
    Interceptor,
    Received,
    current_call,
    current_search,
    running_frame,
)
from ranktrace._capture.spec import MAX_NAME, Spec, flags_of, name_of, signature_of
from ranktrace._capture.streams import is_lazy
from ranktrace._code.describer import Describer
from ranktrace._description import Cut, Flow, Given, Joined, Output, Step, Traits
from ranktrace._display import Displayable, headline, record_of, with_record
from ranktrace._errors import InputError, require_extra
from ranktrace._export import lifecycle
from ranktrace._export.client import TOKEN_VARIABLE, is_loopback, is_loopback_host, parse_retry_after
from ranktrace._export.spool import DEFAULT_DB, SUFFIX, spool_folder
from ranktrace._export.wire import (
    FEEDBACK_KEY,
    HEALTH_KEY,
    LINEAGE_KEY,
    PARTS_SCOPE,
    SCOPE,
    SEPARATOR,
    TRACE_ID,
    VERSION,
    Lineage,
    encode_call,
    encode_request,
    encode_wiring,
)
from ranktrace._files import DRAFT, FILE_MODE, FOLDER_MODE, PROJECT_FOLDER, atomic, make_folder, private, sync
from ranktrace._health import capture_failed, count, warn_once
from ranktrace._lineage import (
    ANSWERS,
    HYBRID_ARGUMENT,
    KINDS,
    MAX_CALLS,
    MAX_CANDIDATES,
    PIPELINE,
    REQUESTS,
    TEXT_KINDS,
    UNAVAILABLE,
    Argument,
    Call,
    Feedback,
    Flag,
    Input,
    Kind,
    Match,
    Origin,
    Ranking,
    Trace,
    Wiring,
    build,
    equal_list,
)
from ranktrace._normalizers import NORMALIZERS
from ranktrace._redaction import MAX_TEXT, MAX_VALUE, Redactor, is_passage
from ranktrace._searches import Search
from ranktrace._session import BackgroundLoop, Session, on_this_loop, ranking_trace
from ranktrace._settings import Settings, current_settings, intercept_settings, use_settings
