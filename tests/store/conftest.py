import pytest

from failwell.store.redis.calls import SCRIPTS
from failwell.store.redis.link import Script

#: Goes before a script, and takes the place of its ``redis``.
ONLY_DECLARED_KEYS = """
local real, declared = redis, {}
for _, key in ipairs(KEYS) do declared[key] = true end
local function checked(call)
  return function(command, key, ...)
    if command == 'TIME' then return call(command) end
    if command == 'INFO' then return call(command, key) end
    if not declared[key] then error('undeclared key ' .. tostring(key)) end
    local many = command == 'DEL' or command == 'UNLINK' or command == 'EXISTS'
    if many and select('#', ...) > 0 then error('unchecked keys') end
    return call(command, key, ...)
  end
end
local redis = {
  call = checked(real.call), pcall = checked(real.pcall), error_reply = real.error_reply
}
"""


@pytest.fixture(autouse=True)
def scripts_touch_only_declared_keys(monkeypatch):
    for name, script in SCRIPTS.items():
        monkeypatch.setitem(SCRIPTS, name, Script(ONLY_DECLARED_KEYS + script.source.decode()))
