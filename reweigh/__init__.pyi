from . import agents as agents
from . import envs as envs
from . import evaluation as evaluation
from . import integrations as integrations
from . import protocols as protocols
from . import studies as studies
from ._core.callbacks import Callback as Callback
from ._core.callbacks import ProgressBar as ProgressBar
from ._serving.decider import Decider as Decider
from ._serving.decider import Decision as Decision
from .agents import check_agent as check_agent
from .collect import collect as collect
from .envs import BanditEnv as BanditEnv
from .formats.ingest._read import read_log as read_log
from .formats.stored._policy_file import load_policy as load_policy
from .log import BanditLog as BanditLog
from .policy import Policy as Policy

__version__: str
