-- The first step of a run. `tags` and `ids` are as run.lua stores them.

local nonce, lease, task, tags, ids, plan, message = unpack(ARGV, 6)
local aliases = split(ids)
if try('EXISTS', KEY, SAVED) ~= 0 or any_forbidden(aliases) or buried(id, name) then return nil end

local due, held = ('%d'):format(now + lease), '0|held|' .. holder .. '|' .. nonce .. '|'
local grown, entries = 1100, {}
for _, alias in ipairs(aliases) do
  entries[#entries + 1] = '0'
  entries[#entries + 1] = alias .. SEP .. id
  grown = grown + #alias + #id + 111
end
call('ZADD', P .. 'ids', unpack(entries))
for tag in tags:gmatch('[^\31]+') do
  call('ZADD', P .. 'tag:' .. tag, NOW, id)
  grown = grown + 150
end
call('ZADD', P .. 'tag:all', NOW, id)
call('ZADD', P .. 'tag:state:running', NOW, id)
call('ZADD', P .. 'due', due, id)
call('ZADD', P .. 'leases', due, boot)
call('SADD', P .. 'held:' .. boot, id .. SEP .. name)
call('HSET', SAVED, 'm:' .. name, message)

local fields = {
  ROW, row, TOKEN, held, 'state', 'running', 'created', NOW, 'task', task, 'tags', tags,
  'i:' .. redis.sha1hex(ids):sub(1, 16), ids,
  plan ~= '' and 'p:' .. name or nil, plan ~= '' and plan or nil,
}
for i = 2, #fields, 2 do grown = grown + cost(#fields[i]) end
call('HSET', KEY, 'book', BOOK:format(1, 1, 0, 0, 0), 'updated', NOW,
  'size', ('%d'):format(grown), 'blob_size', ('%d'):format(cost(#message)), unpack(fields))
count('rows', nil, grown)
count('saved', nil, cost(#message))
return 1
