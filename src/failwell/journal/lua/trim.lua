-- Drops A.run; or the oldest runs of A.tag, or only their blobs.

local rows, saved = 0, 0

local function drop_blobs(id)
  local key = P .. 'saved:' .. id
  for _, name in ipairs(try('HKEYS', key)) do saved = saved + cost(call('HSTRLEN', key, name)) end
  call('UNLINK', key)
  call('ZREM', P .. 'tag:saved', id)
end

local function drop(id)
  local key = P .. 'run:' .. id
  local head = try('HMGET', key, 'state', 'tags', 'size')
  for _, name in ipairs(try('HKEYS', key)) do
    if string.sub(name, 1, 2) == 'i:' then
      for _, alias in ipairs(split(call('HGET', key, name))) do
        call('ZREM', P .. 'ids', alias .. SEP .. id)
      end
    end
  end
  call('UNLINK', key)
  rows = rows + (tonumber(head[3]) or 0)
  for _, tag in ipairs(split(head[2])) do
    call('ZREM', P .. 'tag:' .. tag, id)
    if string.sub(tag, 1, 6) == 'cause:' and call('EXISTS', P .. 'tag:' .. tag) == 0 then
      call('HDEL', P .. 'causes', string.sub(tag, 7))
    end
  end
  call('ZREM', P .. 'tag:all', id)
  call('ZREM', P .. 'due', id)
  if head[1] then call('ZREM', P .. 'tag:state:' .. head[1], id) end
  if head[1] ~= 'succeeded' then
    drop_blobs(id)
    call('ZREM', P .. 'tag:unsuccessful', id)
  end
end

local doomed = {A.run}
if A.tag then
  local key, excess = P .. 'tag:' .. A.tag, 0
  if A.keep ~= cjson.null then excess = call('ZCARD', key) - A.keep end
  if A.age ~= cjson.null then excess = math.max(excess, call('ZCOUNT', key, '-inf', now - A.age)) end
  doomed = excess > 0 and call('ZRANGE', key, 0, math.min(excess, A.limit) - 1) or {}
  -- Also clears the entry of a run that Redis evicted.
  if #doomed > 0 then call('ZREMRANGEBYRANK', key, 0, #doomed - 1) end
end
for _, id in ipairs(doomed) do
  if A.blobs_only then drop_blobs(id) else drop(id) end
end
if rows > 0 then call('HINCRBY', P .. 'usage', 'rows', -rows) end
if saved > 0 then call('HINCRBY', P .. 'usage', 'saved', -saved) end
return #doomed
