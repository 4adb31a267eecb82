-- Dropping the blobs of a run that has ended.

local function number(text) return tonumber((text or ''):match('^%d+$')) or 0 end

local function drop_blobs(id)
  local key = P .. 'run:' .. id
  local size = number(call('HGET', key, 'blob_size'))
  call('UNLINK', P .. 'saved:' .. id)
  call('ZREM', P .. 'tag:saved', id)
  call('HDEL', key, 'blob_size')
  if size > 0 then call('HINCRBY', P .. 'usage', 'saved', -size) end
end

-- Does not wait for the next pruning: a burst of large messages could fill Redis before it.
local function keep_to_budget()
  for _ = 1, 100 do
    local usage = call('HMGET', P .. 'usage', 'rows', 'saved', 'budget')
    local rows, saved, budget = number(usage[1]), number(usage[2]), tonumber(usage[3])
    if not budget or rows + saved <= budget or saved < budget / 2 then return end
    local oldest = call('ZRANGE', P .. 'tag:saved', 0, 0)[1]
    if not oldest then return end
    drop_blobs(oldest)
    call('HINCRBY', P .. 'usage', 'shed', 1)
  end
end
