-- Shared by the general scripts, whose ARGV[2] is the request as JSON.
--
-- format       string  the journal's format
-- run:ID       hash    state, created, updated, task, summary, tags; book (see run.lua); size and
--                      blob_size (its part of `usage`); t:TOKEN (packed token); i:DIGEST (indexed
--                      ids); and the fields. redis_packing.py has the form of a packed run.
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
-- usage        hash    rows, saved, frames: estimated bytes; tombstones: their number; room, limit:
--                      see `Store.ration`; lost, lost_at: failed runs that were evicted
-- tombstones:N string  see redis_tombstones.py
-- frames       hash    digest to the traceback frames that packed runs share
-- frames:used  zset    the same digests by their last use
-- scrub        string  a cursor in `ids`, while that may have entries of evicted runs

local A = cjson.decode(ARGV[2])

-- `boot` is set while the token is held or ending.
local function token_of(text)
  if not text then return nil end
  local turn, status, holder, nonce, deaths = text:match('^(%d+)|([^|]*)|([^|]*)|([^|]*)|([^|]*)$')
  if not turn then return nil end
  local boot = (status == 'held' or status == 'ending') and holder:match('^[^.]*')
  return {
    turn = tonumber(turn), status = status, holder = holder, nonce = nonce, deaths = deaths,
    boot = boot, open = boot or status == 'queued' or status == 'waiting',
  }
end
