-- Shared by every operation. ARGV[1] is the key prefix, ARGV[2] the request as JSON.
--
-- format       string  the journal's format
-- run:ID       hash    state, open, version, created, updated, care, cancelled, task, summary,
--                      tags, size; t:TOKEN (packed token), i:NAME (indexed ids); and the fields
-- saved:ID     hash    the run's blobs
-- ids          zset    "id SEP run", in lexical order, for exact and prefix look-ups
-- tag:TAG      zset    runs by the time of their last change of state
-- due          zset    runs by when they are next swept
-- leases       zset    boots by when they count as dead
-- workers      hash    boot to info
-- held:BOOT    set     "run SEP token" of the steps that the boot is running
-- forbidden    zset    cancelled ids that no run has shown yet
-- causes       hash    cause to info
-- counters     hash    endings by state and task
-- usage        hash    rows, saved: estimated bytes

local call, P, A = redis.call, ARGV[1], cjson.decode(ARGV[2])
local SEP, FORMAT = '\31', '1'
-- What Redis spends on an entry beyond its text.
local FIELD_COST, INDEX_COST = 96, 150

local format = call('GET', P .. 'format')
if format and format ~= FORMAT then return redis.error_reply('FAILWELL_FORMAT ' .. format) end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local NOW = string.format('%d', now)

local function split(text)
  local parts = {}
  for part in string.gmatch(text or '', '[^\31]+') do parts[#parts + 1] = part end
  return parts
end

local function cost(length) return length + math.floor(length / 4) + FIELD_COST end

-- A key of the wrong type reads as missing, so one bad record stops nothing else.
local function try(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then return {} end
  return reply
end

local function token_of(text)
  if not text then return nil end
  local turn, status, holder, nonce, deaths = string.match(text, '^(%d+)|(%a+)|([^|]*)|([^|]*)|(.*)$')
  if not turn then return nil end
  return {turn = tonumber(turn), status = status, holder = holder, nonce = nonce, deaths = deaths}
end

local function is_busy(token) return token.status == 'held' or token.status == 'ending' end
local function is_open(token) return token.status ~= 'closed' and token.status ~= 'returnable' end
local function boot_of(holder) return string.match(holder, '^[^.]*') end

local function head_of(id)
  local v = try('HMGET', P .. 'run:' .. id, 'state', 'created', 'updated', 'task', 'summary')
  return {id, v[1] or '', v[2] or '', v[3] or '', v[4] or '', v[5] or ''}
end
